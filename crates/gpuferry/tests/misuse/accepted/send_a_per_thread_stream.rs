fn main() -> gpuferry::Result<()> {
    let gpu = gpuferry::Device::cpu()?;
    let stream = gpu.legacy_stream();
    std::thread::spawn(move || stream.synchronize()).join().unwrap()?;
    Ok(())
}
