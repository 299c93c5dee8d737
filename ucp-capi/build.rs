//! Makes the library one that the dynamic loader takes for UCX's.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libucp.so.0");
    // Open MPI unloads its components, and our threads and fork handlers may outlive that.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
