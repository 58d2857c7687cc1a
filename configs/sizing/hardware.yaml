format: 1
# Each entry is [memory bandwidth in GB/s, dense 16-bit TFLOPS, GB/s to the other GPUs in one direction].
# Source: NVIDIA's data sheets. The link is NVLink in the p types, and PCIe in the g types.
gpus:
  T4: [320, 65, 16]
  A10G: [600, 70, 32]
  L4: [300, 121, 32]
  L40S: [864, 362, 32]
  A100 40GB: [1555, 312, 300]
  A100 80GB: [2039, 312, 300]
  H100: [3350, 989, 450]
  H200: [4800, 989, 450]
  B200: [7700, 2250, 900]
  B300: [7750, 2250, 900]
  RTX PRO Server 6000: [1597, 468, 64]

# Each type is the smallest with its GPUs, so a larger one only costs more.
# The value is USD an hour on demand, or null if unknown.
# These are AWS's list prices for SageMaker as public projects quote them. None was read from AWS for this table.
prices_as_of: 2026-10
prices:
  # Quoted from the Price List API in October 2026, for hosting in us-east-1.
  ml.g5.xlarge: 1.408
  ml.g6.xlarge: 1.1267
  # Quoted from that API for hosting in us-east-1, in 2026.
  ml.g6e.xlarge: 2.6054
  # Quoted from that API on 27 October 2026, for training in us-east-1. Wherever both were quoted, hosting cost the same.
  ml.g5.12xlarge: 7.09
  ml.g5.48xlarge: 20.36
  ml.g6e.12xlarge: 13.12
  ml.g6e.48xlarge: 37.66
  # Quoted from that API on 19 June 2026, for training in us-east-1.
  ml.g7e.2xlarge: 4.2039
  ml.g7e.12xlarge: 10.3576
  # Quoted without a date from the price list for us-west-2, beside the same g7e prices.
  ml.g6.12xlarge: 5.752
  ml.g6.48xlarge: 16.688
  ml.g7e.24xlarge: 20.7152
  ml.g7e.48xlarge: 41.4304
  ml.p4d.24xlarge: 25.2513
  ml.p5.48xlarge: 63.296
  # Quoted without a date or a region, beside the same price for ml.g5.12xlarge.
  ml.g4dn.xlarge: 0.736
  ml.g4dn.12xlarge: 4.89
  ml.p4de.24xlarge: null
  ml.p5.4xlarge: null
  ml.p5e.48xlarge: null
  ml.p5en.48xlarge: null
  ml.p6-b200.48xlarge: null
  ml.p6-b300.48xlarge: null
