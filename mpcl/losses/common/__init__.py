"""What the losses share: the course of a call, and the walk over the blocks of logits."""
