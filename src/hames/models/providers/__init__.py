"""The providers, which convert requests and replies to and from each API's wire format."""
