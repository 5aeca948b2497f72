FROM debian:12-slim
COPY scripts/system-packages.sh /tmp/
RUN /tmp/system-packages.sh && rm -rf /var/lib/apt/lists/*
COPY . /jtcoll
WORKDIR /jtcoll
RUN make install
CMD ["make", "demo"]
