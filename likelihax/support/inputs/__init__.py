"""What users pass in, converted and checked: arrays, frames, sparse matrices, sequences and settings."""
