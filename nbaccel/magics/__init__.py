"""The IPython extension: %%distributed, %nbaccel and the configuration widget."""
