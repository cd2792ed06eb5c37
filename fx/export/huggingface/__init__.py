"""Export for transformers."""
