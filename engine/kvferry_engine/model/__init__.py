"""What a checkpoint says: the model's shape and its tensors. Nothing here computes."""
