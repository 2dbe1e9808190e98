# The image of kuberay.yaml. From the checkout: docker build -f clusters/Dockerfile .
FROM python:3.11-slim-bookworm

# MuJoCo draws with EGL or OSMesa, PushT's OpenCV needs libGL and GLib, compile=true and Triton
# need a compiler, and KubeRay may probe with wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ libegl1 libosmesa6 libgl1 libglib2.0-0 wget \
    && rm -rf /var/lib/apt/lists/*
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,graphics
# GKE mounts the driver here, and leaves it to the image to look for it.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib PATH=/usr/local/nvidia/bin:$PATH

# Jobs start here, so the checkout's own configs and modules are found.
WORKDIR /opt/project
COPY . .
# On Linux, the plain release of torch that constraints.txt names is its CUDA build.
RUN pip install --no-cache-dir -c constraints.txt -e '.[mujoco,dmcontrol,pusht]' ray==2.61.0

RUN useradd --create-home --uid 1000 ray
USER 1000
