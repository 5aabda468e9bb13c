fn main() -> gpuferry::Result<()> {
    let gpu = gpuferry::Device::cpu()?;
    let stream = gpu.stream()?;
    let (mut pieces, buffer) = ([[1u8]; 2], gpu.zeros::<u8>(2)?);
    stream.scope(|s| s.copy(&buffer, gpuferry::Scatter::new(&mut pieces)))?;
    assert_eq!(pieces[1][0], 0);
    Ok(())
}
