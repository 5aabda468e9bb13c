//! Names the library as it is installed, since `gpuferry` is taken in Cargo's output.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libgpuferry.so.0");
    // Its threads last as long as the process.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
