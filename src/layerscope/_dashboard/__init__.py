"""The dashboard: a local web server, its page, and the same page as a one-file report.

The page in ``web/`` asks for a route such as ``/api/heatmap``. ``server`` checks the request, finds
the run in ``run_index``, gets arrays from ``_query``, and sends them as JSON. A report stores the
same answers inside the page. This is the only package that turns arrays into JSON or base64.

- ``server.py``: the routes, and the server that listens on a port.
- ``access.py``: who may ask, and which files may be read.
- ``run_index.py``: opens the runs under a folder, keeps some open, and puts pictures first.
- ``run_list.py``: the list of runs, whose losses and findings are read in the background.
- ``answers.py``: ``RunAnswers``, which answers each route for one run, and the answers' JSON.
- ``findings.py``: the diagnosis of a run, and where two runs first differ.
- ``snapshots.py``: pictures of stored tensors.
- ``web_files.py``: loads the files of ``web/``, and adds the palette's colours.
- ``report/``: builds the one-file report.
- ``web/``: the page, in plain JavaScript modules. ``main.js`` begins with a map of them.
"""
