// The slice viewer of report.html, which defines `findElement`, `frames`, `apexIndex` and `baseIndex`.
const slider = findElement("#slider");
const overlayToggle = findElement("#overlay-toggle");
const axialView = findElement("#axial .view");
const profileChart = findElement("#profile svg");
// The distance that a trackpad scrolls for one slice. One notch of a mouse wheel is one slice.
const SCROLL_PX_PER_SLICE = 40;
const DRAG_PX_PER_SLICE = 10;
// The size of a chart's plot area, as in charts.py.
const [CHART_WIDTH, CHART_HEIGHT] = [400, 150];
const FRAME_OFFSETS_BY_KEY = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 };

const getFrameIndex = () => Number(slider.value);
const canStepFrames = (offset) => getFrameIndex() + offset in frames;
const toChartX = (frame) => CHART_WIDTH * (frame.slice_index - apexIndex) / (baseIndex - apexIndex);

// The form controls hold the state, because the browser restores them after Back and Forward.
function renderFrame() {
  const frame = frames[getFrameIndex()];
  findElement("#axial .scan").src = frame.scan_data_url;
  findElement("#axial .overlay").src = frame.overlay_data_url;
  findElement("#caption").textContent = frame.caption;
  findElement("#profile .marker")?.setAttribute("d", `M${toChartX(frame)} 0v${CHART_HEIGHT}`);
  document.body.classList.toggle("overlay-hidden", !overlayToggle.checked);
}
function selectFrame(frameIndex) {
  slider.value = frameIndex;
  renderFrame();
}
const stepFrames = (offset) => selectFrame(getFrameIndex() + offset);

slider.addEventListener("input", renderFrame);
overlayToggle.addEventListener("change", renderFrame);
// The browser may restore the controls only after this event.
addEventListener("pageshow", () => { renderFrame(); setTimeout(renderFrame); });

let accumulatedScrollPx = 0;
axialView.addEventListener("wheel", (event) => {
  const { deltaX, deltaY } = event;
  const isVertical = Math.abs(deltaY) > Math.abs(deltaX);
  if (event.ctrlKey || !isVertical || !canStepFrames(Math.sign(deltaY))) return;
  event.preventDefault();
  if (accumulatedScrollPx * deltaY < 0) accumulatedScrollPx = 0;
  const isInPixels = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL;
  accumulatedScrollPx += isInPixels ? deltaY : deltaY * SCROLL_PX_PER_SLICE;
  if (Math.abs(accumulatedScrollPx) >= SCROLL_PX_PER_SLICE) {
    stepFrames(Math.sign(accumulatedScrollPx));
    accumulatedScrollPx = 0;
  }
}, { passive: false });

let dragStart = null;
axialView.addEventListener("pointerdown", (event) => {
  dragStart = { x: event.clientX, y: event.clientY, frameIndex: getFrameIndex() };
  axialView.setPointerCapture(event.pointerId);
});
axialView.addEventListener("pointermove", (event) => {
  if (!dragStart) return;
  const deltaX = event.clientX - dragStart.x;
  const deltaY = event.clientY - dragStart.y;
  const distancePx = Math.abs(deltaX) > Math.abs(deltaY) ? deltaX : deltaY;
  selectFrame(dragStart.frameIndex + Math.trunc(distancePx / DRAG_PX_PER_SLICE));
});
axialView.addEventListener("lostpointercapture", () => { dragStart = null; });

addEventListener("keydown", (event) => {
  const offset = FRAME_OFFSETS_BY_KEY[event.key];
  if (!offset || event.altKey || event.ctrlKey || event.metaKey) return;
  // Up and Down scroll the page until the image is in the viewport, and again past its last slice.
  const { top, bottom } = axialView.getBoundingClientRect();
  const isInViewport = top > -1 && bottom < innerHeight + 1;
  const isVertical = event.key === "ArrowUp" || event.key === "ArrowDown";
  if (isVertical && event.target !== slider && !(isInViewport && canStepFrames(offset))) return;
  event.preventDefault();
  stepFrames(offset);
});

profileChart?.addEventListener("click", (event) => {
  const screenToChart = profileChart.getScreenCTM().inverse();
  const { x } = new DOMPoint(event.clientX, event.clientY).matrixTransform(screenToChart);
  const distances = frames.map((frame) => Math.abs(toChartX(frame) - x));
  selectFrame(distances.indexOf(Math.min(...distances)));
  axialView.scrollIntoView({ block: "nearest" });
});

renderFrame();
