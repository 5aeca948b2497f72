"""The compiled CPU engine and the Mosaic GPU kernels of jtcoll. Private to that package."""
