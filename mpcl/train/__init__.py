"""The reference trainer: a client of the public interface, meant to be copied."""
