format: jb-book
root: book/welcome
parts:
  - caption: Foundations
    chapters:
      - file: notebooks/01_start_here
      - file: notebooks/02_v0_and_the_roofline
      - file: notebooks/03_reading_the_compiler
      - file: notebooks/04_fragments
      - file: notebooks/05_feeding_them
  - caption: The climb
    chapters:
      - file: notebooks/06_v1_tensor_cores
      - file: notebooks/07_v2_pipelining
      - file: notebooks/08_v3_rasterization
      - file: notebooks/09_v4_tma_epilogue
  - caption: The craft
    chapters:
      - file: notebooks/10_when_it_goes_wrong
      - file: notebooks/11_measuring_honestly
      - file: notebooks/12_beyond_hopper
  - caption: Reference
    chapters:
      - file: book/reference/api
      - file: book/reference/parts
      - file: book/reference/instructions
      - file: book/reference/figures
      - file: book/reference/simulator
      - file: book/reference/results
      - file: book/reference/glossary
      - file: book/reference/troubleshooting
      - file: book/reference/contributing
      - file: book/reference/further_reading
