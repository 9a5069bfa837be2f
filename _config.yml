title: Tensor Cores from Python
author: the book's maintainers
copyright: "2026"

# Both are needed to keep Sphinx out of .venv.
only_build_toc_files: true
exclude_patterns: [".*", "_build"]

execute:
  execute_notebooks: "off"  # pages show the committed outputs, which nbval checks

parse:
  myst_enable_extensions: [colon_fence, deflist]  # no dollarmath: MathJax would need the network

sphinx:
  local_extensions:
    browser_files: book/extensions
    browser_pages: book/extensions
    in_browser: book/browser  # no extension, but the extensions import it
    recorded: book/extensions
    site_stamp: book/extensions
  config:
    extensions:  # Jupyter Book's own list, less Thebe, whose script fails on every page
      - browser_files
      - browser_pages
      - browser_playground
      - jupyter_book
      - myst_nb
      - downloads
      - glossary
      - narrow
      - recorded
      - site_stamp
      - spoilers
      - sphinx.ext.autodoc
      - sphinx.ext.napoleon
      - sphinx_book_theme
      - sphinx_comments
      - sphinx_copybutton
      - sphinx_external_toc
      - sphinx_togglebutton
    html_static_path: [book/styles]
    html_css_files: [book.css]
    html_js_files: [search.js, theme.js]
    html_show_copyright: false
    default_role: literal
    autodoc_member_order: bysource
    autodoc_typehints: none
    add_module_names: false
    toc_object_entries: false
    napoleon_use_ivar: true
    myst_heading_anchors: 3
    nb_merge_streams: true
    nb_mime_priority_overrides:
      - [html, text/html, 0]
    html_theme_options:
      navbar_persistent: []
      use_download_button: true
      use_fullscreen_button: false
