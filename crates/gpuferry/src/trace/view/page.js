// Shows the details of the mark under the pointer or the finger, within the window.
const box = document.getElementById("details");

function show({ target, clientX, clientY }) {
  const details = target.dataset?.details;
  box.hidden = !details;
  if (!details) return;
  box.textContent = details;
  const { clientWidth, clientHeight } = document.documentElement;
  const below = clientY + 16;
  const top = below + box.offsetHeight < clientHeight ? below : clientY - box.offsetHeight - 8;
  box.style.left = `${Math.max(4, Math.min(clientX + 12, clientWidth - box.offsetWidth - 4))}px`;
  box.style.top = `${Math.max(4, top)}px`;
}

addEventListener("pointermove", show);
addEventListener("pointerdown", show);
for (const scrolling of ["wheel", "pointercancel"]) addEventListener(scrolling, () => (box.hidden = true));
