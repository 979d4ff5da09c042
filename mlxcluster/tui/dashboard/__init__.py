"""The dashboard. `pages.py` turns a snapshot into lines of text, and `app.py` shows them."""
