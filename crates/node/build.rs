//! Generates the gRPC code for the definitions in `proto/`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(
        ["csi.proto", "registration.proto", "provider.proto"],
        ["proto"],
    )?;
    tonic_prost_build::configure()
        .build_transport(false)
        .btree_map(".")
        // These carry tokens or secrets, so they must not be printable.
        .skip_debug([
            ".csi.v1.NodePublishVolumeRequest",
            ".v1alpha1.MountRequest",
            ".v1alpha1.MountResponse",
            ".v1alpha1.File",
        ])
        .compile_fds(descriptors)?;
    Ok(())
}
