name: Book

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      matrix:
        python: ["3.11", "3.12"]
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - run: make book
      - run: make test SLOW=1
      - if: matrix.python == '3.12'
        uses: actions/upload-pages-artifact@v5
        with:
          path: _build/html
      - if: matrix.python == '3.12'
        uses: actions/upload-artifact@v7
        with:
          name: notebooks
          path: _build/html/_sources/notebooks

  # A reader's machine: the package and JupyterLab, with no compiler and no pins.
  read:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.14" }
          - { os: macos-latest, python: "3.13" }
          - { os: windows-latest, python: "3.13" }
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install ".[lab]"
      - run: jupyter execute notebooks/*.ipynb
        shell: bash

  # Colab opens notebooks only from GitHub. This branch holds the site's copies, which install the
  # package, and each push replaces it.
  colab:
    if: github.event_name == 'push'
    needs: build
    runs-on: ubuntu-latest
    concurrency: colab
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v6
      - run: git switch --orphan generated-notebooks
      - uses: actions/download-artifact@v7
        with:
          name: notebooks
      - run: |
          git add ./*.ipynb
          git -c user.name="github-actions[bot]" \
            -c user.email="github-actions[bot]@users.noreply.github.com" \
            commit --message "The chapters at $GITHUB_SHA, for Colab"
          git push --force origin generated-notebooks

  # Needs Settings > Pages > Source to be "GitHub Actions".
  publish:
    if: github.event_name == 'push'
    needs: build
    runs-on: ubuntu-latest
    concurrency: pages
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - id: deploy
        uses: actions/deploy-pages@v5
