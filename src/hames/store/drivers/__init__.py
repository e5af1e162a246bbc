"""The databases under a store, their schema, and how each tells which workers are alive."""
