"""How each framework words its errors and names its GPUs.

Patterns match squeezed text, so their spaces and capitals are only for the reader. Each starts with
literal text, the longer the faster. `#` stands for a number to capture.
"""

from peersweep.errors import CODES, ErrorName

PATH = r"(?:[\w./\\~+@-]{1,300}+:){1,3}?\d[\d\x20]{0,6}"  # with its line number

# What stands between "CUDA" and one of its enums or messages, with the code where the framework prints it.
OPENERS = [
    r"(?:runtime|driver)? (?:error|failure) (?:code)? [:(]? #\)?",  # PyTorch, Paddle, NCCL, llama.cpp
    r"Success [(.] # vs \.? 0\)?",  # Caffe, Caffe2, MXNet
    r"Success == \w{1,30} \(0 vs\. #\) (?:Cuda Error:)?",  # Paddle 1
    r"Check FAIL file=.{1,300}? error=#",  # PyTorch 0 and 1
    r"APIError: \[#\] (?:Call to \w{1,60}? results in)?",  # Numba
    rf"error at {PATH} code=#",  # NVIDIA's samples
    r"GetDeviceCount\(\)\..{1,200}? Error #:",  # PyTorch at start-up
    r"(?:runtime|driver|Malloc [a-z()]{0,9}?)? (?:error|failure|failed)",
    r"(?=\]?:[a-z]|out of memory)",  # MXNet, Triton, PyTorch
]

MESSAGES = {code.message: code.number for code in CODES.values()} | {
    "an illegal memory access": 700,  # another rank often cuts in before the end
    "illegal memory access": 700,
    "all CUDA-capable devices are busy or unavailable": 46,
    "CUDA-capable device(s) is/are busy or unavailable": 46,
}

# Messages that only CUDA prints. The rest, such as "out of memory", count only after an opener or an enum.
UNMISTAKABLE = [
    *(CODES[n].message for n in (35, 100, 101, 209, 214, 217, 220, 222, 226, 702, 710, 711, 715, 719)),
    *(CODES[n].message for n in (802, 803, 804)),
    "an illegal memory access",
    "all CUDA-capable devices are busy or unavailable",
    "CUDA-capable device(s) is/are busy or unavailable",
]

# Errors in a framework's own words, which carry no CUDA code. A number in one is a GPU.
PHRASES: dict[ErrorName, list[str]] = {
    "invalid_ordinal": [
        r"AssertionError: Invalid device id",
        r"device = 0 && device < num_gpus (?:.{1,300}? device=#, num_gpus)?",  # squeezing drops ">"
        r"Attempting to deserialize object on CUDA device # but",
        r"Duplicate GPU detected",
        r"id must be less than GPU count (?:, but received id is: #)?",
        r"Invalid CUDAPlace\(#\)",
        r"listed an invalid (?:GPU|Device) id '#'",
        r"The number of required GPUs exceeds",
    ],
    "peer_unsupported": [
        r"the array resides \(#\) is different from the current device \(#\)\. Peer access is unavailable",
        r"P2P is disabled between NVLINK connected GPUs # and #\. This should not be",
    ],
    "wrong_data": [
        r"Verification error @ element",
        r"Out of bounds values : [1-9]\d* FAILED",
        r"nvidia 0000:[\da-f:.]{7}: AMD-Vi: Event logged \[IO_PAGE_FAULT",
    ],
    "hang": [
        r"caught collective operation timeout",
        r"watchdog got stuck for",
        r"and may be stuck (?!.{0,4000} Thread is unstuck)",
        r"Termination timeout for",
        r"Engine iteration timed out",
        r"TimeoutError: RPC call to \w{1,40} timed out",
    ],
    "gpu_lost": [
        r"has fallen off the bus",
        r"Unable to determine the device handle for GPU (?:#: 0000)? (?:.{1,40}? GPU is lost)?",
        r"GPU is lost",
        r"RmInitAdapter failed",
        r"No CUDA GPUs are available",
    ],
    "out_of_memory": [
        r"Out of memory (?:allocating \d|to allocate \d|error on GPU #|while trying to allocate)",
        r"OutOfMemoryError: Allocation on device (?:#)?",
        r"PaddleCheckError: out of memory",
        r"cuMemAlloc failed: out of memory",
        r"Failed to allocate request for .{1,60}? on device ordinal #",
        r"OOM when allocating tensor (?!.{1,200}? by allocator (?:mkl)? cpu)",
        r"Allocator \(GPU_#_bfc\) ran out of memory (?!.{1,150}? The caller indicates that this is not)",
        r"No available memory for the cache blocks",
    ],
    "link_error": [r"SXid \(PCI:"],
    "not_ready": [r"fabric manager NVIDIA GPU driver interface version .{1,20}? match"],
    "driver_mismatch": [
        r"NVRM: API mismatch",
        r"Driver/library version mismatch",
        r"driver on your system is too old",
        r"does not match DSO version",
    ],
}

# What follows in the wake of another error, and so counts only in a log that holds nothing better.
ECHOES: dict[ErrorName, list[str]] = {
    "device_assert": [r"thread: \[\d+,\d+,\d+\] Assertion"],
    "other": [
        r"CUDA error: (?!no error|none|cudaSuccess|\d)",
        r"CUDA_ERROR_ (?<![=!]=CUDA_ERROR_) (?!PEER_ACCESS_ALREADY)",
        r"NCCL (?:error [1-9:(]|error in:|failure|Unhandled CudaError|SystemError|InternalError|RemoteError)",
        r"NCCL operations have failed or timed out",
        r"_STATUS_ (?:EXECUTION_FAILED|INTERNAL_ERROR|ALLOC_FAILED|NOT_INITIALIZED|MAPPING_ERROR)",
    ],
}

# MXNet's checks compare with an enum that is not the one they got.
ENUM = r"cuda (?<![\w)][=!]=cuda) (?:_ERROR_|Error [a-z])"

# Its last part keeps "GPU has fallen off the bus" from counting twice.
XID = r"Xid \([^)]{5,40}\): #, (?:.{0,80}? has fallen off the bus)?"
ECHO_XIDS = (43, 45, 154)

# An error's name is source code, a hint or advice, and no error, between these.
NOT_AFTER = [
    "Search for `", "Hint: '", "avoid", "prevent", "may cause", "can cause", "in case of",
    "if you see", "if you get", "if you hit", "if you encounter", "if you run into",
    "unhandled",  # NCCL's "unhandled cuda error" ends a line, and the next may start with a rank or a time
]  # fmt: skip
NOT_BEFORE = ['" in str(', "' in str(", '" not in str(', "' not in str(", ": Kill"]

# Text that names the GPUs of the nearest error, and how many squeezed characters may lie between the two.
GPUS_BEFORE = {
    r"enable peer access between device ordinals # and #, status": 160,  # TensorFlow
    r"for CUDA (?:device ordinal|:) #:": 120,  # TensorFlow, JAX
    rf"\[#\] {PATH} NCCL WARN": 60,
    r"failed to peer with device #": 30,  # NCCL
    r"in replica \d+ on device #\. Original Traceback": 6000,  # PyTorch's DataParallel
    r"device #:": 0,  # llama.cpp
    r"GPU #:": 0,
}
GPUS_AFTER = {
    r"current device: #": 120,  # llama.cpp
    r"GPU # (?:; [\d.\x20]+ [GM]iB total|has a total capac)": 60,  # PyTorch
    r'put: "gpu_#/': 1500,  # a Caffe2 operator's inputs and outputs
    r"device_type: 1 (?:cuda_gpu_id|device_id): #": 2000,
    r"device:GPU:# by allocator": 200,  # TensorFlow
    r"participant for device ordinal #": 1,  # JAX
    r"on (?:GPU|device) #": 0,
}
