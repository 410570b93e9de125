"""A data frame that prints with a caption."""

import html

import pandas


class Captioned(pandas.DataFrame):
    """A frame that prints under `attrs["caption"]`. Whatever is made from it is a plain frame."""

    def __repr__(self) -> str:
        return f"{self.attrs['caption']}\n{super().__repr__()}"

    def _repr_html_(self) -> str | None:
        table = super()._repr_html_()
        return table and f"<p>{html.escape(self.attrs['caption'])}</p>{table}"
