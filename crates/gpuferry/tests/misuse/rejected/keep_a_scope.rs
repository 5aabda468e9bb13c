fn main() -> gpuferry::Result<()> {
    let gpu = gpuferry::Device::cpu()?;
    let stream = gpu.stream()?;
    let mut buffer = gpu.zeros::<u8>(1)?;
    let escaped = stream.scope(|s| Ok(s))?;
    escaped.copy(&[1], &mut buffer)?;
    Ok(())
}
