"""The book's solutions to its closing projects, each written as a reader would write it."""
