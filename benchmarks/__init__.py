"""Times jaxflash beside its peers (`python -m benchmarks.run`) and writes the tables and the plot
(`python -m benchmarks.report`)."""
