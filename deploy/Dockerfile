# Adds gpunap and CRIU to an image that has your program. From the repository's root:
#
#     docker build -f deploy/Dockerfile --build-arg BASE=YOUR_IMAGE -t gpunap-train .
#
# BASE needs glibc, ca-certificates, and Python 3.10 or later with pip. The driver comes from the node.
ARG BASE=python:3.12-slim

FROM rust:1-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends python3-pip gpgv
WORKDIR /source
COPY scripts/get-criu scripts/
RUN scripts/get-criu /opt/criu
COPY . .
RUN scripts/build-wheel --out /wheel

FROM ${BASE}
USER 0
COPY --from=build /opt/criu /opt/criu
RUN --mount=from=build,source=/wheel,target=/wheel \
    python3 -m pip install --no-index --break-system-packages /wheel/gpunap-*.whl
ENV GPUNAP_CRIU=/opt/criu/criu
ENV GPUNAP_HOME=/tmp/gpunap
# PyTorch looks the user's name up, and takes it from here if the image has no entry for the id.
ENV USER=gpunap HOME=/tmp/home
USER 1000:1000
ENTRYPOINT []
CMD ["gpunap", "doctor"]
