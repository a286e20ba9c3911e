"""The fp8 matmul with dequantising scales."""
