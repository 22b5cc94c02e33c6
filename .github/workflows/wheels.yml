# Builds the manylinux wheels and the sdist. pyproject.toml says which wheels, and how to test them.
name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        python: [cp311, cp312]
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: pipx run --spec 'cibuildwheel~=4.4' cibuildwheel --only "$BUILD"
        env:
          BUILD: ${{ matrix.python }}-manylinux_x86_64
      - uses: actions/upload-artifact@v6
        with:
          name: wheel-${{ matrix.python }}
          path: wheelhouse/*.whl
          if-no-files-found: error

  sdist:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v6
        with:
          name: sdist
          path: dist/*.tar.gz
          if-no-files-found: error
