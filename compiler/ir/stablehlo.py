print_stablehlo = lambda *a: ""
