format: jb-book
root: book/welcome
defaults:
  numbered: 1  # chapters, but not their sections
parts:
  - caption: Foundations
    chapters:
      - file: notebooks/01_start_here
      - file: notebooks/02_the_machine
      - file: notebooks/03_v0_and_the_roofline
      - file: notebooks/04_parts
      - file: notebooks/05_fragments
      - file: notebooks/06_feeding_them
  - caption: The climb
    chapters:
      - file: notebooks/07_v1_tensor_cores
      - file: notebooks/08_v2_pipelining
      - file: notebooks/09_v3_rasterization
      - file: notebooks/10_v4_tma_epilogue
  - caption: The craft
    chapters:
      - file: notebooks/11_when_it_goes_wrong
      - file: notebooks/12_measuring_honestly
      - file: notebooks/13_reading_the_compiler
  - caption: Past cuBLAS
    chapters:
      - file: notebooks/14_v5_persistent_blocks
      - file: notebooks/15_v6_clusters
      - file: notebooks/16_choosing_a_kernel
  - caption: Kernels for models
    chapters:
      - file: notebooks/17_number_formats
      - file: notebooks/18_epilogue_fusion
      - file: notebooks/19_attention
      - file: notebooks/20_projects
  - caption: Blackwell
    chapters:
      - file: notebooks/21_b1_tensor_memory
      - file: notebooks/22_b2_b3_three_roles
      - file: notebooks/23_b4_b5_the_epilogue
  - caption: Other GPUs and languages
    chapters:
      - file: notebooks/24_the_portable_ladder
      - file: notebooks/25_in_other_languages
  - caption: Practice
    numbered: false
    chapters:
      - file: book/playground
      - file: book/progress
  - caption: Reference
    numbered: false
    chapters:
      - file: book/reference/installing
      - file: book/reference/teaching
      - file: book/reference/api
      - file: book/reference/pytorch
      - file: book/reference/cards
      - file: book/reference/tuning
      - file: book/reference/parts
      - file: book/reference/instructions
      - file: book/reference/figures
      - file: book/reference/simulator
      - file: book/reference/estimate
      - file: book/reference/browser
      - file: book/reference/results
      - file: book/reference/glossary
      - file: book/reference/dictionary
      - file: book/reference/troubleshooting
      - file: CHANGELOG
      - file: book/reference/contributing
      - file: book/reference/further_reading
