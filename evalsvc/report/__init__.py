"""Figures, HTML and video, from data that it is handed."""
