"""Node metadata, node helpers and code generation."""
