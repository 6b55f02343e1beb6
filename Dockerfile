# docker build --target cpu|gpu|jetson -t rtiod .
# docker run -e RTIOD_TOKEN -p 8000:8000 -v rtiod:/data rtiod rtsp://camera.local/main

FROM scratch AS source
COPY pyproject.toml README.md LICENSE constraints.txt /src/
COPY rtiod /src/rtiod
COPY export /src/export
COPY runtime /src/runtime
COPY calib /src/calib
COPY deploy /src/deploy

FROM nvcr.io/nvidia/l4t-jetpack:r36.4.0 AS jetson
# This image has no torch. Give the URL of a wheel built for JetPack 6, or `learn` will use the CPU.
ARG TORCH
# The host's number for the render group, without which CUDA does not start: getent group render
ARG RENDER_GID=104
RUN --mount=from=source,source=/src,target=/src,rw sh /src/deploy/image.sh jetson ${TORCH:+"$TORCH"}
ENV PATH=/opt/rtiod/bin:$PATH XDG_DATA_HOME=/data XDG_CACHE_HOME=/data/cache
USER rtiod
VOLUME /data
EXPOSE 8000
HEALTHCHECK --start-period=20m CMD ["python", "/opt/rtiod/healthcheck.py", "8000"]
ENTRYPOINT ["rtiod", "serve", "--host", "0.0.0.0", "--port", "8000"]

# The development image, since install.sh reads the CUDA version from nvcc.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04 AS gpu
RUN --mount=from=source,source=/src,target=/src,rw sh /src/deploy/image.sh gpu
ENV PATH=/opt/rtiod/bin:$PATH XDG_DATA_HOME=/data XDG_CACHE_HOME=/data/cache
USER rtiod
VOLUME /data
EXPOSE 8000
HEALTHCHECK --start-period=10m CMD ["python", "/opt/rtiod/healthcheck.py", "8000"]
ENTRYPOINT ["rtiod", "serve", "--host", "0.0.0.0", "--port", "8000"]

FROM debian:bookworm-slim AS cpu
RUN --mount=from=source,source=/src,target=/src,rw sh /src/deploy/image.sh cpu
ENV PATH=/opt/rtiod/bin:$PATH XDG_DATA_HOME=/data XDG_CACHE_HOME=/data/cache
USER rtiod
VOLUME /data
EXPOSE 8000
HEALTHCHECK --start-period=1m CMD ["python", "/opt/rtiod/healthcheck.py", "8000"]
ENTRYPOINT ["rtiod", "serve", "--host", "0.0.0.0", "--port", "8000"]
