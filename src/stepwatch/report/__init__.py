"""Self-contained HTML pages, which contain no script and load nothing.

`page` has the page shell and the text elements, and `plot` has the charts. `run`, `capture` and `comparison` build
their pages from them, and `stepwatch.analysis.memory` builds the memory timeline.
"""
