fn main() -> gpuferry::Result<()> {
    let gpu = gpuferry::Device::cpu()?;
    let (stream, other) = (gpu.stream()?, gpu.stream()?);
    let (mut pieces, buffer) = ([[1u8]; 2], gpu.zeros::<u8>(2)?);
    let mut scatter = gpuferry::Scatter::new(&mut pieces);
    stream.scope(|s| {
        s.copy(&buffer, &mut scatter)?;
        other.copy(&buffer, &mut scatter)
    })?;
    Ok(())
}
