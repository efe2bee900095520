"""Results for people to look at: overlays, charts, tables and the HTML report."""
