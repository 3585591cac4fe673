"""A report as sentences, as HTML and as text. Nothing here needs IPython or torch."""
