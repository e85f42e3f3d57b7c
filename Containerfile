# An image with the program, NVRTC for NVIDIA GPUs, and Mesa's Vulkan drivers for AMD's and Intel's.
# docs/install.md shows how to run it.

FROM docker.io/library/rust:1-trixie AS build
WORKDIR /source
COPY . .
RUN CARGO_PROFILE_RELEASE_STRIP=symbols cargo build --locked --release

FROM docker.io/library/python:3-slim-trixie
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libvulkan1 mesa-vulkan-drivers \
    && rm -rf /var/lib/apt/lists/*
# The program finds these as it does after an install of its wheel.
RUN pip install --no-cache-dir 'nvidia-cuda-nvrtc==13.*' nvidia-cuda-nvrtc-cu12
COPY --from=build /source/target/release/strata-graph /usr/local/bin/

ENV HF_HOME=/cache/huggingface STRATA_CACHE_DIR=/cache/strata-graph
VOLUME /cache
EXPOSE 8080
ENTRYPOINT ["strata-graph"]
CMD ["--help"]
