"""The reference trainer, a client of mpcl's public interface. Start reading at `loop.py`."""
