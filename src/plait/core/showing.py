"""What objects show in a notebook."""

import base64
from html import escape


def html(text: str, png: bytes | None = None) -> str:
    """Text as a terminal would have it, and a picture below it."""
    picture = f'<img src="data:image/png;base64,{base64.b64encode(png).decode()}">' if png else ""
    return f"<pre>{escape(text)}</pre>{picture}"
