"""Examples for interactive teaching: clips, box tracking, and the tray of unnamed objects."""
