"""Parses the console's pages and submits their forms, like a browser without JavaScript."""

import json
from html.parser import HTMLParser

ORDER = {"name": "research-llama", "model": "llama-4", "workspace": "research", "units": 50, "term_months": 3}


class Page(HTMLParser):
    """A page's `text`, its `links`, the `fields` that its forms would send, and its `tags`."""

    def __init__(self, response):
        super().__init__()
        self.response, self.status = response, response.status_code
        self.links, self.fields, self.tags, self._text_chunks = [], {}, [], []
        self._open_field = None
        self.feed(response.text)
        self.text = " ".join(" ".join(self._text_chunks).split())

    @property
    def charts(self):
        """Each chart's lines, by its title."""
        charts = [json.loads(attrs["data-chart"]) for _, attrs in self.tags if "data-chart" in attrs]
        return {chart["title"]: chart["lines"] for chart in charts}

    def handle_starttag(self, tag, attrs):
        attrs = dict(attrs)
        self.tags.append((tag, attrs))
        self.links += [attrs[key] for key in ("href", "src") if key in attrs]
        if tag == "input" and (attrs.get("type") not in ("radio", "checkbox") or "checked" in attrs):
            self.fields[attrs["name"]] = attrs.get("value", "")
        elif tag in ("select", "textarea"):
            self._open_field = tag, attrs["name"]
        elif tag == "option" and ("selected" in attrs or self._open_field[1] not in self.fields):
            self.fields[self._open_field[1]] = attrs["value"]

    def handle_data(self, data):
        self._text_chunks.append(data)
        if self._open_field and self._open_field[0] == "textarea":
            self.fields[self._open_field[1]] = data

    def handle_endtag(self, tag):
        if self._open_field and tag == self._open_field[0]:
            self.fields.setdefault(self._open_field[1], "")
            self._open_field = None


class ConsoleClient:
    def __init__(self, client):
        self.client = client

    async def get(self, path="/", /, **query):
        return Page(await self.client.get(path, params=query))

    def post(self, path, /, **fields):
        return self.client.post(path, data=fields)

    async def submit(self, page, path=None, /, **changes):
        """Submit the form of `page` to `path` with `changes`, and return the resulting page."""
        url = path or page.response.url.copy_with(query=None)
        return Page(await self.client.post(url, data={**page.fields, **changes}, follow_redirects=True))

    async def review_order(self, path, /, **order):
        """Fill in the order form at `path`, and return the resulting page."""
        return await self.get(path, **{**(await self.get(path)).fields, **order}, review=1)

    async def crawl_links(self):
        """Return every page that is reachable from the overview, by URL."""
        pages, pending = {}, [self.client.base_url.path]
        while pending:
            if (link := pending.pop()) not in pages:
                response = await self.client.get(self.client.base_url.join(link))
                pages[link] = Page(response)
                if "html" in response.headers["content-type"]:
                    pending += [href for href in pages[link].links if not href.startswith("#")]
        return pages
