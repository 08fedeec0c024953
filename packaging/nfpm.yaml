# packaging/package fills in the variables.
name: gpu-shared
arch: ${PACKAGE_ARCH}
version: ${PACKAGE_VERSION}
version_schema: none
release: "1"
section: admin
priority: optional
maintainer: ${MAINTAINER}
description: |-
  let containers share NVIDIA GPUs safely
  Gives each container a cap on GPU memory and a share of GPU time, or a MIG
  partition, under Docker, containerd, Podman and CRI-O. It needs NVIDIA's
  driver and a container engine, which it does not install.

# Only folders of our own are trees: an rpm must not own those of the system.
contents:
  - { expand: true, dst: /usr/bin/, src: "${PACKAGE_WORK}/root/usr/bin/*" }
  - { expand: true, dst: /usr/libexec/gpu-shared, src: "${PACKAGE_WORK}/root/usr/libexec/gpu-shared", type: tree }
  - { expand: true, dst: /usr/share/gpu-shared, src: "${PACKAGE_WORK}/root/usr/share/gpu-shared", type: tree }
  - { expand: true, dst: /usr/share/doc/gpu-shared, src: "${PACKAGE_WORK}/root/usr/share/doc/gpu-shared", type: tree }
  - { expand: true, dst: /usr/share/man/man1/, src: "${PACKAGE_WORK}/root/usr/share/man/man1/*" }
  - { expand: true, dst: /usr/share/bash-completion/completions/, src: "${PACKAGE_WORK}/root/usr/share/bash-completion/completions/*" }
  - { expand: true, dst: /usr/share/fish/vendor_completions.d/, src: "${PACKAGE_WORK}/root/usr/share/fish/vendor_completions.d/*" }
  - { dst: /etc/gpu-shared, type: dir }

  - { packager: rpm, expand: true, dst: /usr/lib/systemd/system/gpu-shared.service, src: "${PACKAGE_WORK}/root/usr/lib/systemd/system/gpu-shared.service" }
  - { packager: rpm, expand: true, dst: /usr/share/zsh/site-functions/_gpu-shared, src: "${PACKAGE_WORK}/root/usr/share/zsh/site-functions/_gpu-shared" }

  - { packager: deb, expand: true, dst: /lib/systemd/system/gpu-shared.service, src: "${PACKAGE_WORK}/root/usr/lib/systemd/system/gpu-shared.service" }
  - { packager: deb, expand: true, dst: /usr/share/zsh/vendor-completions/_gpu-shared, src: "${PACKAGE_WORK}/root/usr/share/zsh/site-functions/_gpu-shared" }
  - { packager: deb, expand: true, dst: /usr/share/doc/gpu-shared/changelog.Debian.gz, src: "${PACKAGE_WORK}/changelog.gz" }
  - { packager: deb, dst: /usr/share/doc/gpu-shared/copyright, src: packaging/deb/copyright, file_info: { mode: 0644 } }
  - { packager: deb, dst: /usr/share/lintian/overrides/gpu-shared, src: packaging/deb/lintian-overrides, file_info: { mode: 0644 } }

scripts:
  postinstall: packaging/scripts/after-install
  preremove: packaging/scripts/before-remove
  postremove: packaging/scripts/after-remove

# The driver and the engines have too many names and sources to depend on.
overrides:
  deb:
    depends: ["libc6 (>= 2.28)", passwd]
  rpm:
    depends: ["glibc >= 2.28", /usr/sbin/groupadd]
