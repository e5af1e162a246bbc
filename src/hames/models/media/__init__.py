"""Pictures, speech and embeddings: checking the files, and calling the models that take them."""
