"""The source and the stored weights, run in transformers a layer at a time."""
