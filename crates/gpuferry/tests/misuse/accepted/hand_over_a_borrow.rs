fn main() -> gpuferry::Result<()> {
    let gpu = gpuferry::Device::cpu()?;
    let stream = gpu.stream()?;
    let (source, mut buffer) = (vec![1u8], gpu.zeros(1)?);
    std::mem::forget(stream.start_upload(source, &mut buffer)?);
    Ok(())
}
