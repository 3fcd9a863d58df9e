"""The live view: `ecosched serve`."""
