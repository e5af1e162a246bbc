"""Embedded models. Each runs in a process of its own and speaks OpenAI's protocol on 127.0.0.1."""
