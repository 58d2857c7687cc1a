# This file lists the instance types that SageMaker hosts on, from the smallest size of each family up.
# Source: AWS's descriptions of the EC2 types of the same names, and NVIDIA's list of compute capabilities.
# A larger size does not always have more GPUs: ml.g5.12xlarge has four and ml.g5.16xlarge has one.
format: 1
gpus:
  # Memory is what the driver shows. For a T4 that is less than the 16384 MiB which AWS lists.
  T4: {memory_mib: 15360, capability: 7.5}
  V100: {memory_mib: 16384, capability: 7.0}
  A10G: {memory_mib: 22888, capability: 8.6}
  L4: {memory_mib: 22888, capability: 8.9}
  L40S: {memory_mib: 45776, capability: 8.9}
  A100 40GB: {memory_mib: 40960, capability: 8.0}
  A100 80GB: {memory_mib: 81920, capability: 8.0}
  H100: {memory_mib: 81920, capability: 9.0}
  H200: {memory_mib: 144384, capability: 9.0}
  B200: {memory_mib: 183359, capability: 10.0}
  B300: {memory_mib: 275040, capability: 10.3}
  RTX PRO 4500: {memory_mib: 32768, capability: 12.0}
  RTX PRO Server 6000: {memory_mib: 98304, capability: 12.0}
# Alternatives are drawn from these types. Each is the smallest with its GPUs, and every engine has kernels for them.
offered: [ml.g5.xlarge, ml.g5.12xlarge, ml.g5.48xlarge, ml.g6e.xlarge, ml.g6e.12xlarge, ml.g6e.48xlarge, ml.p4d.24xlarge,
          ml.p4de.24xlarge, ml.p5.4xlarge, ml.p5.48xlarge, ml.p5en.48xlarge]
# Each entry is [GPUs, their model, GiB of RAM, GB of local disk].
instances:
  ml.g4dn.xlarge: [1, T4, 16, 125]
  ml.g4dn.2xlarge: [1, T4, 32, 225]
  ml.g4dn.4xlarge: [1, T4, 64, 225]
  ml.g4dn.8xlarge: [1, T4, 128, 900]
  ml.g4dn.12xlarge: [4, T4, 192, 900]
  ml.g4dn.16xlarge: [1, T4, 256, 900]
  ml.g5.xlarge: [1, A10G, 16, 250]
  ml.g5.2xlarge: [1, A10G, 32, 450]
  ml.g5.4xlarge: [1, A10G, 64, 600]
  ml.g5.8xlarge: [1, A10G, 128, 900]
  ml.g5.12xlarge: [4, A10G, 192, 3800]
  ml.g5.16xlarge: [1, A10G, 256, 1900]
  ml.g5.24xlarge: [4, A10G, 384, 3800]
  ml.g5.48xlarge: [8, A10G, 768, 7600]
  ml.g6.xlarge: [1, L4, 16, 250]
  ml.g6.2xlarge: [1, L4, 32, 450]
  ml.g6.4xlarge: [1, L4, 64, 600]
  ml.g6.8xlarge: [1, L4, 128, 900]
  ml.g6.12xlarge: [4, L4, 192, 3760]
  ml.g6.16xlarge: [1, L4, 256, 1880]
  ml.g6.24xlarge: [4, L4, 384, 3760]
  ml.g6.48xlarge: [8, L4, 768, 7520]
  ml.g6e.xlarge: [1, L40S, 32, 250]
  ml.g6e.2xlarge: [1, L40S, 64, 450]
  ml.g6e.4xlarge: [1, L40S, 128, 600]
  ml.g6e.8xlarge: [1, L40S, 256, 900]
  ml.g6e.12xlarge: [4, L40S, 384, 3800]
  ml.g6e.16xlarge: [1, L40S, 512, 1900]
  ml.g6e.24xlarge: [4, L40S, 768, 3800]
  ml.g6e.48xlarge: [8, L40S, 1536, 7600]
  ml.g7.2xlarge: [1, RTX PRO 4500, 32, 440]
  ml.g7.4xlarge: [1, RTX PRO 4500, 64, 875]
  ml.g7.8xlarge: [1, RTX PRO 4500, 128, 930]
  ml.g7.12xlarge: [2, RTX PRO 4500, 192, 1900]
  ml.g7.24xlarge: [4, RTX PRO 4500, 384, 3800]
  ml.g7.48xlarge: [8, RTX PRO 4500, 768, 7600]
  ml.g7e.2xlarge: [1, RTX PRO Server 6000, 64, 1900]
  ml.g7e.4xlarge: [1, RTX PRO Server 6000, 128, 1900]
  ml.g7e.8xlarge: [1, RTX PRO Server 6000, 256, 1900]
  ml.g7e.12xlarge: [2, RTX PRO Server 6000, 512, 3800]
  ml.g7e.24xlarge: [4, RTX PRO Server 6000, 1024, 7600]
  ml.g7e.48xlarge: [8, RTX PRO Server 6000, 2048, 15200]
  ml.p4d.24xlarge: [8, A100 40GB, 1152, 8000]
  ml.p4de.24xlarge: [8, A100 80GB, 1152, 8000]
  ml.p5.4xlarge: [1, H100, 256, 3800]
  ml.p5.48xlarge: [8, H100, 2048, 30400]
  ml.p5e.48xlarge: [8, H200, 2048, 30400]
  ml.p5en.48xlarge: [8, H200, 2048, 30400]
  ml.p6-b200.48xlarge: [8, B200, 2048, 30400]
  ml.p6-b300.48xlarge: [8, B300, 4096, 30400]
  ml.p3.2xlarge: [1, V100, 61, 0]
  ml.p3.8xlarge: [4, V100, 244, 0]
  ml.p3.16xlarge: [8, V100, 488, 0]
# Each entry is the GiB of RAM.
cpu_instances:
  {ml.t2.medium: 4, ml.t2.large: 8, ml.t2.xlarge: 16, ml.t2.2xlarge: 32, ml.m4.xlarge: 16, ml.m4.2xlarge: 32,
   ml.m4.4xlarge: 64, ml.m4.10xlarge: 160, ml.m4.16xlarge: 256, ml.m5.large: 8, ml.m5.xlarge: 16, ml.m5.2xlarge: 32,
   ml.m5.4xlarge: 64, ml.m5.12xlarge: 192, ml.m5.24xlarge: 384, ml.m5d.large: 8, ml.m5d.xlarge: 16, ml.m5d.2xlarge: 32,
   ml.m5d.4xlarge: 64, ml.m5d.12xlarge: 192, ml.m5d.24xlarge: 384, ml.c4.large: 3.75, ml.c4.xlarge: 7.5,
   ml.c4.2xlarge: 15, ml.c4.4xlarge: 30, ml.c4.8xlarge: 60, ml.c5.large: 4, ml.c5.xlarge: 8, ml.c5.2xlarge: 16,
   ml.c5.4xlarge: 32, ml.c5.9xlarge: 72, ml.c5.18xlarge: 144, ml.c5d.large: 4, ml.c5d.xlarge: 8, ml.c5d.2xlarge: 16,
   ml.c5d.4xlarge: 32, ml.c5d.9xlarge: 72, ml.c5d.18xlarge: 144, ml.r5.large: 16, ml.r5.xlarge: 32, ml.r5.2xlarge: 64,
   ml.r5.4xlarge: 128, ml.r5.12xlarge: 384, ml.r5.24xlarge: 768, ml.r5d.large: 16, ml.r5d.xlarge: 32,
   ml.r5d.2xlarge: 64, ml.r5d.4xlarge: 128, ml.r5d.12xlarge: 384, ml.r5d.24xlarge: 768, ml.c6i.large: 4,
   ml.c6i.xlarge: 8, ml.c6i.2xlarge: 16, ml.c6i.4xlarge: 32, ml.c6i.8xlarge: 64, ml.c6i.12xlarge: 96,
   ml.c6i.16xlarge: 128, ml.c6i.24xlarge: 192, ml.c6i.32xlarge: 256, ml.m6i.large: 8, ml.m6i.xlarge: 16,
   ml.m6i.2xlarge: 32, ml.m6i.4xlarge: 64, ml.m6i.8xlarge: 128, ml.m6i.12xlarge: 192, ml.m6i.16xlarge: 256,
   ml.m6i.24xlarge: 384, ml.m6i.32xlarge: 512, ml.r6i.large: 16, ml.r6i.xlarge: 32, ml.r6i.2xlarge: 64,
   ml.r6i.4xlarge: 128, ml.r6i.8xlarge: 256, ml.r6i.12xlarge: 384, ml.r6i.16xlarge: 512, ml.r6i.24xlarge: 768,
   ml.r6i.32xlarge: 1024, ml.m7i.large: 8, ml.m7i.xlarge: 16, ml.m7i.2xlarge: 32, ml.m7i.4xlarge: 64,
   ml.m7i.8xlarge: 128, ml.m7i.12xlarge: 192, ml.m7i.16xlarge: 256, ml.m7i.24xlarge: 384, ml.m7i.48xlarge: 768,
   ml.c7i.large: 4, ml.c7i.xlarge: 8, ml.c7i.2xlarge: 16, ml.c7i.4xlarge: 32, ml.c7i.8xlarge: 64, ml.c7i.12xlarge: 96,
   ml.c7i.16xlarge: 128, ml.c7i.24xlarge: 192, ml.c7i.48xlarge: 384, ml.r7i.large: 16, ml.r7i.xlarge: 32,
   ml.r7i.2xlarge: 64, ml.r7i.4xlarge: 128, ml.r7i.8xlarge: 256, ml.r7i.12xlarge: 384, ml.r7i.16xlarge: 512,
   ml.r7i.24xlarge: 768, ml.r7i.48xlarge: 1536}
