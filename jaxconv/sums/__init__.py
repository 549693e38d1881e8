"""Any `Sum`, a tile at a time: exactly, sequentially, or in the hardware's order."""
