"""Child processes: their deadlines and messages, what they import, and ranks."""
