"""How attention is computed: families of generators from (spec, config) to TIR. Importing this needs no TVM."""
