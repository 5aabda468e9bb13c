fn main() -> gpuferry::Result<()> {
    let gpu = gpuferry::Device::cpu()?;
    let stream = gpu.per_thread_stream();
    std::thread::spawn(move || stream.synchronize()).join().unwrap()?;
    Ok(())
}
